/* Runs recorded calls with the library as it is built for another processor. See other_processors.py.
 *
 * It first prints which instruction set it uses. Then each request is a Header, an image of
 * memory, the places of the pointers in it, and the Calls. The answer is the image afterwards.
 */
#include <stdio.h>

#include "instructions.h"

typedef struct { int64_t threads, image_bytes, num_pointers, num_calls; } Header;
typedef struct { char name[32]; int64_t offset, size; } Call;

void *sl_new_pool(int64_t threads, int64_t rank), *sl_new_program(void *pool);
int sl_record(void *program, const char *name, const void *args, size_t size);
int64_t sl_replay(void *program, int64_t first, int64_t pause_after_us);
void sl_free_program(void *program), sl_free_pool(void *pool);
void sl_pack(int64_t type, const uint8_t *in, int64_t num_rows, int64_t row_bytes, int64_t width, uint8_t *out);

static void receive(void *into, size_t size) {
    if (fread(into, 1, size, stdin) != size) exit(0);
}

int main(void) {
    puts(sl_instruction_set(0));
    for (Header header; fflush(stdout) == 0;) {
        receive(&header, sizeof header);
        uint8_t *image = aligned_alloc(64, header.image_bytes);
        receive(image, header.image_bytes);
        for (int64_t i = 0, at; i < header.num_pointers; i++) {
            receive(&at, sizeof at);
            *(int64_t *)(image + at) += (int64_t)image;
        }
        void *pool = sl_new_pool(header.threads, 0), *program = sl_new_program(pool);
        for (Call call; header.num_calls-- > 0;) {
            receive(&call, sizeof call);
            int64_t *args = (int64_t *)(image + call.offset);
            if (!strcmp(call.name, "pack")) sl_pack(args[0], (void *)args[1], args[2], args[3], args[4], (void *)args[5]);
            else if (sl_record(program, call.name, args, call.size)) return 1;
        }
        sl_replay(program, 0, 0);
        sl_free_program(program), sl_free_pool(pool);
        fwrite(image, 1, header.image_bytes, stdout);
        free(image);
    }
    return 1;
}
