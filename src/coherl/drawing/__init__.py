"""The one plot style and the one page shell."""
