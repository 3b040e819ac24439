"""The parts that a method is made of. `base.Part` lists the points where they act."""
