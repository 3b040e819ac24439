# Self-training with an EMA teacher and ClassMix (Tranheden et al., 2021), as DAFormer runs it.
model: {encoder: resnet101c.gluon_in1k, head: deeplabv2, dilations: [6, 12]}
teacher: {enabled: true, momentum: 0.99}
