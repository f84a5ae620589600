"""A cache of fixed-size records in a state directory, and their transfer to and from a device."""
