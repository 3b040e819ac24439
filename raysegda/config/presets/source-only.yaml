# Supervised training on the source alone: the baseline that adaptation must beat.
# After another method, it turns that method's parts off and keeps its model and schedule.
source.enabled: true
teacher: {enabled: false, update: ema, is_result: false}
rare_class.enabled: false
feature_distance.weight: 0
feature_loss.weight: 0
prn.enabled: false
contrast.weight: 0
fourier.enabled: false
mic.weight: 0
tcr.keep: 0
strong_view.enabled: false
pseudo.negative_weight: 0
