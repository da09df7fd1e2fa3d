name: extend
kind: extend
