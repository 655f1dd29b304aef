"""The stage graph, and running it: the stage protocol, the engine, run records, the cache and garbage collection."""
