"""The checks of `verify`, by what they look at. Each problem that they find carries the way to mend it."""
