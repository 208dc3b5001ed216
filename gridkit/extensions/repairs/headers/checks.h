// The old names of torch's checks. GRIDKIT_OWN_... says that the project defines one later.
#pragma once

#if !defined(AT_CHECK) && !defined(GRIDKIT_OWN_AT_CHECK)
#define AT_CHECK TORCH_CHECK
#endif
#if !defined(AT_WARN) && !defined(GRIDKIT_OWN_AT_WARN)
#define AT_WARN TORCH_WARN
#endif
#if !defined(AT_INDEX_ERROR) && !defined(GRIDKIT_OWN_AT_INDEX_ERROR)
#define AT_INDEX_ERROR(...) TORCH_CHECK_INDEX(false, __VA_ARGS__)
#endif
#if !defined(CHECK_EQ) && !defined(GRIDKIT_OWN_CHECK_EQ)
#define CHECK_EQ TORCH_CHECK_EQ
#endif
#if !defined(CHECK_NE) && !defined(GRIDKIT_OWN_CHECK_NE)
#define CHECK_NE TORCH_CHECK_NE
#endif
#if !defined(CHECK_LT) && !defined(GRIDKIT_OWN_CHECK_LT)
#define CHECK_LT TORCH_CHECK_LT
#endif
#if !defined(CHECK_LE) && !defined(GRIDKIT_OWN_CHECK_LE)
#define CHECK_LE TORCH_CHECK_LE
#endif
#if !defined(CHECK_GT) && !defined(GRIDKIT_OWN_CHECK_GT)
#define CHECK_GT TORCH_CHECK_GT
#endif
#if !defined(CHECK_GE) && !defined(GRIDKIT_OWN_CHECK_GE)
#define CHECK_GE TORCH_CHECK_GE
#endif
#if !defined(DCHECK_EQ) && !defined(GRIDKIT_OWN_DCHECK_EQ)
#define DCHECK_EQ TORCH_DCHECK_EQ
#endif
#if !defined(DCHECK_NE) && !defined(GRIDKIT_OWN_DCHECK_NE)
#define DCHECK_NE TORCH_DCHECK_NE
#endif
#if !defined(DCHECK_LT) && !defined(GRIDKIT_OWN_DCHECK_LT)
#define DCHECK_LT TORCH_DCHECK_LT
#endif
#if !defined(DCHECK_LE) && !defined(GRIDKIT_OWN_DCHECK_LE)
#define DCHECK_LE TORCH_DCHECK_LE
#endif
#if !defined(DCHECK_GT) && !defined(GRIDKIT_OWN_DCHECK_GT)
#define DCHECK_GT TORCH_DCHECK_GT
#endif
#if !defined(DCHECK_GE) && !defined(GRIDKIT_OWN_DCHECK_GE)
#define DCHECK_GE TORCH_DCHECK_GE
#endif
#if !defined(CHECK_NOTNULL) && !defined(GRIDKIT_OWN_CHECK_NOTNULL)
#define CHECK_NOTNULL TORCH_CHECK_NOTNULL
#endif
