"""`raysegda doctor`: whether a run will work here, how long it will take, and how to speed it."""
