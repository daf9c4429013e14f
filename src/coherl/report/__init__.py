"""`coherl report`: runs in, one page out. It loads neither JAX nor the emulator. See docs/report.md."""
