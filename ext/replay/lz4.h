/* The LZ4 block format, for the frames of a replay buffer.
 *
 * pyarrow has this codec too, but each of its calls allocates and gives up the GIL, and one draw
 * decodes hundreds of frames. The tests check this code against pyarrow's in both directions.
 */
#ifndef OW_LZ4_H
#define OW_LZ4_H

#include <stdbool.h>
#include <stddef.h>

/* The decoder copies in whole chunks, so both of its buffers need this many bytes past the end. */
#define OW_LZ4_SLACK 32

/* Compress `size` bytes, fewer than 2 GiB. Return the new size, or 0 if it would exceed `room`. */
size_t ow_lz4_compress(void *target, size_t room, const void *source, size_t size);
/* Return whether `source` was a valid block of exactly `size` bytes. Any input is safe. */
bool ow_lz4_decompress(void *target, size_t size, const void *source, size_t source_size);

#endif
