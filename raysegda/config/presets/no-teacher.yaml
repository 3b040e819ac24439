# After a method: turns off what learns from unlabelled images, and keeps what it does with labels.
teacher: {enabled: false, update: ema, is_result: false}
prn.enabled: false
fourier.enabled: false
feature_loss.weight: 0
mic.weight: 0
tcr.keep: 0
strong_view.enabled: false
pseudo.negative_weight: 0
