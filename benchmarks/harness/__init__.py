"""How it is measured: checks, timing, worker processes and the peers' runtimes."""
