name: mixture
kind: mixture
