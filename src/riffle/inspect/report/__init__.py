"""One self-contained HTML page that says what a corpus holds, and whether to trust it."""

from riffle.inspect.report.write import report, write_run_report

__all__ = ["report", "write_run_report"]
