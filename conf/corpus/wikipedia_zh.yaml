name: wikipedia_zh
kind: hub
path: wikimedia/wikipedia
subset: 20231101.zh
