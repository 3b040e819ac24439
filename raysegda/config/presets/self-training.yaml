# A moving-average teacher labels the target, and ClassMix pastes source classes over it.
teacher.enabled: true
