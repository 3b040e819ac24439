# Self-training with an EMA teacher and ClassMix (Tranheden et al., 2021).
base: source-only
teacher.enabled: true
teacher.momentum: 0.99
