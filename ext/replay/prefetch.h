/* A hint that the cache line at an address will soon be read. */
#ifndef OW_PREFETCH_H
#define OW_PREFETCH_H

#if defined(__GNUC__)
#define ow_prefetch(address) __builtin_prefetch(address)
#else
#define ow_prefetch(address) ((void)(address))
#endif

#endif
