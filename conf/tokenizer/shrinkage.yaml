name: shrinkage
kind: shrinkage
