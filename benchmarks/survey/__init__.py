"""Time and memory of every interface, each beside its peers."""
