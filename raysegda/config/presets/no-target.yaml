# After a method: turns off what learns from the target, and keeps what it does with the source.
base: no-teacher
data.labelled: null
