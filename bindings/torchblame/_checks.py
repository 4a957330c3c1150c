from torchblame._native import C
check_finite = C.check_finite
def flush(): C.deliver_queued(True)
