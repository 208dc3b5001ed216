// Codes that cuFFT no longer returns, and that old code still has a message for.
#pragma once

#define CUFFT_INCOMPLETE_PARAMETER_LIST static_cast<cufftResult>(0xA)
#define CUFFT_PARSE_ERROR static_cast<cufftResult>(0xC)
#define CUFFT_LICENSE_ERROR static_cast<cufftResult>(0xF)
