"""A shop whose checkout takes the stock and the money together, or neither."""

import random
import tempfile
from collections import Counter

import anabranch as ab

PRICES = {"tea": 4, "cup": 9, "pot": 25}


class Shop:
    stock = ab.partitioned(Counter[str])
    money = ab.partitioned(Counter[str])
    carts = ab.partitioned(dict[str, dict[str, int]])

    def deliver(self, item: str, count: int) -> None:
        self.stock[item] += count

    def top_up(self, customer: str, amount: int) -> None:
        self.money[customer] += amount

    def fill_cart(self, customer: str, items: dict[str, int]) -> None:
        self.carts[customer] = items

    @ab.atomic
    def checkout(self, customer: str) -> int:
        """If it raises, the cart, the stock and the money are as they were."""
        cost = 0
        for item, count in self.carts.pop(customer).items():
            if self.stock[item] < count:
                raise ValueError("out of stock")
            self.stock[item] -= count
            cost += count * PRICES[item]
        if self.money[customer] < cost:
            raise ValueError("not enough money")
        self.money[customer] -= cost
        self.money["till"] += cost
        return cost

    @ab.atomic
    def books(self) -> tuple[int, int]:
        """Give what the stock is worth, and what is in the till."""
        return sum(PRICES[item] * count for item, count in self.stock.items()), self.money["till"]


def main(customers: int = 1000, hosts: int = 2) -> None:
    """Let many customers check out at once, with too little stock for all of them."""
    luck, names = random.Random(1), [f"customer {n}" for n in range(customers)]
    with tempfile.TemporaryDirectory() as folder, ab.Cluster(folder, hosts=hosts) as cluster:
        shop = ab.compile(Shop).deploy(cluster)
        for item in PRICES:
            shop.deliver(item, customers // 2)
        for name in names:
            shop.top_up(name, luck.randint(10, 80))
            shop.fill_cart(name, {item: luck.randint(1, 2) for item in luck.sample([*PRICES], 2)})
        before = shop.books()
        endings = [ab.when(shop.checkout(name), lambda _: "sold", str) for name in names]
        for ending, count in Counter(ab.wait(ab.gather(endings))).most_common():
            print(f"{ending}: {count}")
        (worth, _), (left, till) = ab.wait(before), ab.wait(shop.books())
        print(f"stock worth {worth:,} became stock worth {left:,} and {till:,} in the till")
