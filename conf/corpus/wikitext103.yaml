# The train split holds about 540 MB. With the default shares, protocol=scaled streams about 180 MB of it.
name: wikitext103
kind: hub
path: Salesforce/wikitext
subset: wikitext-103-raw-v1
document: wikitext
stream_seed: null  # Articles span rows and shards, so they are read in file order.
