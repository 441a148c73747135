"""The one writer: it applies changes, makes them durable and tells watchers."""
