"""How code reaches a device: JAX's set-up, compiling, and several runs as one program."""
