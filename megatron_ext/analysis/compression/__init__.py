"""Measure the error that compression adds to each layer, in its parallel and perpendicular parts."""
