"""From host memory to a device, through the handlers in ffi/."""
