"""Evidence for the seven promises. Each module is a command, and exits non-zero if one breaks."""
