name: hub
kind: hub
