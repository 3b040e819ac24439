# Supervised training on the source alone: the baseline that adaptation must beat.
# After another method, it turns that method's parts off and keeps its model and schedule.
base: no-teacher
source.enabled: true
rare_class.enabled: false
feature_distance.weight: 0
contrast.weight: 0
