/*
 * cuda.h - GPU memory, through a CUDA driver that is loaded when the first of it is registered.
 */
#pragma once

#include "transports/transfer/transport.h"

extern const struct device_ops cuda_device;
