name: pretrained
kind: pretrained
