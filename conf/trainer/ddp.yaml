name: ddp
devices: auto
