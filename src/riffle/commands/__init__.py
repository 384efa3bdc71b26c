"""The single commands, and `run`, which chains them. Each gives steps and a sink to the engine's loop."""
