"""The part of `coherl.drawing.canvas` that `writing` imports from here."""

from coherl.drawing.canvas import saved, style

__all__ = ["saved", "style"]
