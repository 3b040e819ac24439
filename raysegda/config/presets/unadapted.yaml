# After a source-free method: its baseline. One step, which the teacher does not follow, so the
# result is model.init itself, scored like any other run.
train.steps: 1
teacher: {update: interval, interval: 2, is_result: true}
model: {frozen_norm: true, renormalise: false}
tcr.keep: 0
pseudo.floor: 0
data.labelled: null
