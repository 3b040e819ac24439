# Supervised training on the source alone: the baseline that adaptation must beat.
teacher.enabled: false
rare_class.enabled: false
feature_distance.weight: 0
prn.enabled: false
contrast.weight: 0
fourier.enabled: false
