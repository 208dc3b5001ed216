#include <cufft.h>

const char* describe(cufftResult result) {
  switch (result) {
    case CUFFT_INCOMPLETE_PARAMETER_LIST: return "incomplete";
    case CUFFT_PARSE_ERROR: return "parse error";
    case CUFFT_LICENSE_ERROR: return "licence error";
    default: return "other";
  }
}
