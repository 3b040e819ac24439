# Plain self-training of model.init on the target alone.
base: self-training
source.enabled: false
teacher.is_result: true
