# Sizes, margins and class lists as published. Add data.root=DIR.
data.benchmark: gta-cityscapes
