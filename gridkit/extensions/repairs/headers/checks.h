// The old names of torch's checks.
#pragma once

#ifndef AT_CHECK
#define AT_CHECK TORCH_CHECK
#endif
#ifndef AT_WARN
#define AT_WARN TORCH_WARN
#endif
#ifndef AT_INDEX_ERROR
#define AT_INDEX_ERROR(...) TORCH_CHECK_INDEX(false, __VA_ARGS__)
#endif
#ifndef CHECK_EQ
#define CHECK_EQ TORCH_CHECK_EQ
#endif
#ifndef CHECK_NE
#define CHECK_NE TORCH_CHECK_NE
#endif
#ifndef CHECK_LT
#define CHECK_LT TORCH_CHECK_LT
#endif
#ifndef CHECK_LE
#define CHECK_LE TORCH_CHECK_LE
#endif
#ifndef CHECK_GT
#define CHECK_GT TORCH_CHECK_GT
#endif
#ifndef CHECK_GE
#define CHECK_GE TORCH_CHECK_GE
#endif
#ifndef DCHECK_EQ
#define DCHECK_EQ TORCH_DCHECK_EQ
#endif
#ifndef DCHECK_NE
#define DCHECK_NE TORCH_DCHECK_NE
#endif
#ifndef DCHECK_LT
#define DCHECK_LT TORCH_DCHECK_LT
#endif
#ifndef DCHECK_LE
#define DCHECK_LE TORCH_DCHECK_LE
#endif
#ifndef DCHECK_GT
#define DCHECK_GT TORCH_DCHECK_GT
#endif
#ifndef DCHECK_GE
#define DCHECK_GE TORCH_DCHECK_GE
#endif
#ifndef CHECK_NOTNULL
#define CHECK_NOTNULL TORCH_CHECK_NOTNULL
#endif
