# Self-training with rare class sampling and the feature distance (Hoyer et al., 2022).
teacher: {enabled: true, momentum: 0.999}
rare_class.enabled: true
feature_distance.weight: 0.005
pseudo.ignore_margins: true
