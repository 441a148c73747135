"""Planners: they decide on a draft, and place work only through the applier's own checks."""
