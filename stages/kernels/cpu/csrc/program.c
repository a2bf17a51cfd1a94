/* Recorded operations, and the thread pool that replays them in one call. */
#include <fenv.h>
#include <pthread.h>
#include <signal.h>
#include <time.h>

#include "instructions.h"

/* Threads stay awake for as long as Python takes between two Steps, because waking one is slow.
 * Meanwhile they yield to anything else that wants the core. */
enum { LINGER_US = 1000 };

typedef struct {
    const Operation *operation;
    void *args;
} Call;

typedef struct Pool Pool;

typedef struct {
    Pool *pool;
    pthread_t thread;
    void *scratch;
} Member;

/* Threads draw tasks from one counter, and whoever ends an operation's last task opens the next
 * operation. Nobody waits for a thread that holds no task, so a busy machine slows it little. */
struct Pool {
    _Alignas(64) _Atomic uint64_t ticket; /* the operation's task count << 32 | the next task */
    _Alignas(64) _Atomic int64_t num_done;
    const Call *call, *end; /* steady while any task is held */
    int64_t pause_at_us;    /* no operation is opened after this, unless it is 0 */
    _Alignas(64) _Atomic int is_running, is_closing;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
    const Operation *operations;
    int64_t threads;
    size_t scratch_size;
    Member *members; /* the first is whoever calls sl_replay */
};

typedef struct {
    Pool *pool;
    Call *calls;
    int64_t num_calls;
} Program;

static int64_t now_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

static void open_call(Pool *pool, const Call *call, int is_paused) {
    for (; call < pool->end && !is_paused; call++) {
        uint64_t count = call->operation->count(call->args, pool->threads);
        if (count) {
            pool->call = call;
            atomic_store_explicit(&pool->num_done, 0, memory_order_relaxed);
            atomic_store_explicit(&pool->ticket, count << 32, memory_order_release);
            return;
        }
    }
    pool->call = call;
    pool->is_running = 0;
}

static int run_one_task(Pool *pool, const Member *member) {
    uint64_t ticket = atomic_load_explicit(&pool->ticket, memory_order_relaxed);
    if ((uint32_t)ticket >= ticket >> 32) return 0;
    ticket = pool->ticket++;
    if ((uint32_t)ticket >= ticket >> 32) return 0;
    const Call *call = pool->call;
    Task task = {(uint32_t)ticket, ticket >> 32, member->scratch};
    call->operation->run(call->args, task);
    if (++pool->num_done == task.count) open_call(pool, call + 1, pool->pause_at_us && now_us() >= pool->pause_at_us);
    return 1;
}

static void *work(void *argument) {
    const Member *member = argument;
    Pool *pool = member->pool;
    fesetenv(FE_DFL_ENV);
    for (int64_t spins = 0, sleep_at_us = 0; !pool->is_closing;) {
        if (run_one_task(pool, member)) {
            spins = 0;
        } else if (spins <= SPINS_BEFORE_YIELD || pool->is_running || now_us() < sleep_at_us) {
            if (spins == SPINS_BEFORE_YIELD) sleep_at_us = now_us() + LINGER_US;
            wait_a_little(spins++);
        } else {
            pthread_mutex_lock(&pool->mutex);
            while (!pool->is_running && !pool->is_closing) pthread_cond_wait(&pool->wake, &pool->mutex);
            pthread_mutex_unlock(&pool->mutex);
            spins = 0;
        }
    }
    return NULL;
}

static void wake_all(Pool *pool) {
    pthread_mutex_lock(&pool->mutex);
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->mutex);
}

/* From call `first` on. With a time, it pauses between two calls once that has passed.
 * Returns the call to go on from, or 0 at the end. */
EXPORT int64_t sl_replay(Program *program, int64_t first, int64_t pause_after_us) {
    Pool *pool = program->pool;
    fenv_t callers; /* another library may have told this thread to flush denormals */
    fegetenv(&callers);
    fesetenv(FE_DFL_ENV);
    pool->end = program->calls + program->num_calls;
    pool->is_running = 1;
    pool->pause_at_us = pause_after_us ? now_us() + pause_after_us : 0;
    open_call(pool, program->calls + first, 0);
    /* A lone task is done before a sleeper could wake. */
    if (program->num_calls > 1 || pool->ticket >> 32 > 1) wake_all(pool);
    for (int64_t spins = 0; pool->is_running;) {
        if (run_one_task(pool, pool->members)) spins = 0;
        else wait_a_little(spins++);
    }
    fesetenv(&callers);
    return pool->call < pool->end ? pool->call - program->calls : 0;
}

/* How many tasks a recorded operation would be cut into now, for so many threads. */
EXPORT int64_t sl_count_tasks(const Program *program, int64_t index, int64_t threads) {
    return program->calls[index].operation->count(program->calls[index].args, threads);
}

EXPORT const char *sl_source_hash(void) { return SOURCE_HASH; }

EXPORT void sl_free_pool(Pool *pool) {
    pool->is_closing = 1;
    wake_all(pool);
    for (int64_t i = 0; i < pool->threads; i++) {
        if (i) pthread_join(pool->members[i].thread, NULL);
        free(pool->members[i].scratch);
    }
    free(pool->members);
    free(pool);
}

/* `rank` is that of an instruction set. If the system refuses a thread, the pool works with those that it has. */
EXPORT Pool *sl_new_pool(int64_t threads, int64_t rank) {
    Pool *pool = aligned_alloc(64, sizeof *pool);
    Member *members = calloc(threads, sizeof *members);
    if (!pool || !members) return free(pool), free(members), NULL;
    *pool = (Pool){.operations = operations_of(rank), .members = members};
    pthread_mutex_init(&pool->mutex, NULL);
    pthread_cond_init(&pool->wake, NULL);
    sigset_t all, callers; /* signals belong to Python's threads */
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &callers);
    for (pool->threads = 1; pool->threads < threads; pool->threads++) {
        Member *member = members + pool->threads;
        member->pool = pool;
        if (pthread_create(&member->thread, NULL, work, member)) break;
    }
    pthread_sigmask(SIG_SETMASK, &callers, NULL);
    return pool;
}

EXPORT Program *sl_new_program(Pool *pool) {
    Program *program = calloc(1, sizeof *program);
    if (program) program->pool = pool;
    return program;
}

EXPORT void sl_free_program(Program *program) {
    for (int64_t i = 0; i < program->num_calls; i++) free(program->calls[i].args);
    free(program->calls);
    free(program);
}

static int reserve_scratch(Pool *pool, size_t size) {
    if (size <= pool->scratch_size) return 1;
    for (int64_t i = 0; i < pool->threads; i++) {
        void *larger = aligned_alloc(64, CEIL_DIV(size, 64) * 64);
        if (!larger) return 0;
        free(pool->members[i].scratch);
        pool->members[i].scratch = larger;
    }
    pool->scratch_size = size;
    return 1;
}

/* Returns 0, or 1 if no operation has this name and size, or 2 if memory ran out. */
EXPORT int sl_record(Program *program, const char *name, const void *args, size_t args_size) {
    const Operation *operation = program->pool->operations;
    while (operation->name && strcmp(operation->name, name)) operation++;
    if (!operation->name || operation->args_size != args_size) return 1;
    Call *calls = realloc(program->calls, (program->num_calls + 1) * sizeof *calls);
    if (!calls) return 2;
    program->calls = calls;
    void *copy = malloc(args_size);
    if (!copy) return 2;
    calls[program->num_calls++] = (Call){operation, memcpy(copy, args, args_size)};
    size_t scratch_size = operation->scratch_size ? operation->scratch_size(copy) : 0;
    return reserve_scratch(program->pool, scratch_size) ? 0 : 2;
}
