"""The support for compiled loops: how they are compiled and cached, and the operations they may use."""
