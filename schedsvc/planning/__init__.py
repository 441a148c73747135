"""Planners: they decide on a draft, and place work only through the applier's own checks."""

import numpy.ma  # noqa: F401  # Or the first `np.unique` would import it, and hold up the writer.
