/* Real traffic: a key that names an entity, and properties that differ in every message.
 * All of it follows from the message's number, so a consumer can work out what it should get.
 */
#define ENTITIES 100000
#define ID_LENGTH 32
#define FIRST_TIMESTAMP 1700000000

enum { CONTENT_TYPE = 1 << 15, HEADERS = 1 << 13, DELIVERY_MODE = 1 << 12 };
enum { MESSAGE_ID = 1 << 7, TIMESTAMP = 1 << 6 };

/* Different numbers give different results, which look random. */
static inline count scramble(count number) {
    number = (number + 1) * 6364136223846793005;
    number = (number ^ number >> 32) * 6364136223846793005;
    return number ^ number >> 32;
}

static inline const char *verb_of(count number) {
    return (const char *[]){"created", "paid", "packed", "shipped"}[scramble(number) >> 62];
}

/* Such as "load.4711.paid", as a short string. */
static inline uint8_t *store_real_key(uint8_t *to, const char *queue, count number) {
    char entity[8], *digit = entity + sizeof entity;
    *--digit = '.';
    unsigned rest = scramble(number) % ENTITIES;
    do *--digit = '0' + rest % 10; while (rest /= 10);
    *--digit = '.';
    uint8_t *end = store_bytes(store_text(to, queue), digit, entity + sizeof entity - digit);
    end = store_bytes(end, verb_of(number), strlen(verb_of(number)));
    *to = end - to - 1;
    return end;
}

static inline uint8_t *store_header(uint8_t *to, const char *name, const char *text, int length) {
    return store_bytes(store(store(store_text(to, name), 1, 'S'), 4, length), text, length);
}

static inline uint8_t *store_real_properties(uint8_t *to, int delivery_mode, count number) {
    char id[ID_LENGTH];
    count halves[] = {scramble(number), scramble(~number)};
#pragma GCC unroll 32
    for (int i = 0; i < ID_LENGTH; i++)
        id[i] = "0123456789abcdef"[halves[i / 16] >> i % 16 * 4 & 15];

    to = store(to, 2, CONTENT_TYPE | HEADERS | DELIVERY_MODE | MESSAGE_ID | TIMESTAMP);
    uint8_t *table = store_text(to, "application/json");
    /* In the order of their names, as RabbitMQ 4 delivers them however they were sent. */
    to = store(store_text(table + 4, "eta"), 1, 'V');
    to = store_header(to, "event", verb_of(number), strlen(verb_of(number)));
    to = store_header(to, "origin", "web-1", 5);
    to = store(store(store_text(to, "retries"), 1, 'I'), 4, 0);
    to = store_header(to, "tenant", "acme", 4);
    to = store_header(to, "trace", id, ID_LENGTH);
    store(table, 4, to - table - 4);
    to = store_bytes(store(store(to, 1, delivery_mode), 1, ID_LENGTH), id, ID_LENGTH);
    return store(to, 8, FIRST_TIMESTAMP + number / 100000);
}
