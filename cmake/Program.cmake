# The `tessera` program.
