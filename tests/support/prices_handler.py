"""Loads a supplier's prices into a table, item by item, and notes each run's start and end.

A test sets `hold`, `fail` or `reject` in the supplier's row to the price of the file it is for.
"""

import csv
import os
import time

import boto3

from claimcheck import Reject, consumer


@consumer
def handler(claim):
    table = boto3.resource("dynamodb").Table(os.environ["TABLE"])
    row = {"Key": {"id": f"{os.environ['LOADER']} {claim.key}"}}

    def put(expression, value):
        table.update_item(
            **row, UpdateExpression=expression, ExpressionAttributeValues={":v": value}
        )

    def told(action):
        return table.get_item(**row, ConsistentRead=True)["Item"].get(action) == price

    prices = dict(csv.reader(claim.open().read().decode().splitlines()))
    price = prices["bolts"]
    put("SET runs = list_append(runs, :v)", [f"start {price}"])
    try:
        while told("hold"):
            time.sleep(0.1)
        if told("fail"):
            raise ConnectionError("told to")
        if told("reject"):
            raise Reject("told to")
        for item, value in prices.items():
            put(f"SET {item} = :v", value)
    finally:
        put("SET runs = list_append(runs, :v)", [f"end {price}"])
