# Self-training with our own variant of PRN, which departs from the paper.
base: self-training
prn: {enabled: true, plus: true}
