// An H100 SXM, from NVIDIA's data sheet. Times are modelled for it.
#pragma once

enum { H100_F32 = 67, H100_TF32 = 495, H100_HALF = 989, H100_FP8 = 1979 }; // dense TFLOP/s
enum { H100_MULTIPROCESSORS = 132, H100_BYTES_PER_NANOSECOND = 3350 };
