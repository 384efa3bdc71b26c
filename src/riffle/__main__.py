from riffle.cli.main import main

raise SystemExit(main())
