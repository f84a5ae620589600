"""Page transfer between scanned memory and the log, shared by the engine and by sessions."""
